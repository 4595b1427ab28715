from wsiprof.cli import main

main()
