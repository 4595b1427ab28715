"""An engine that stays up and runs one short pass after another, for `bench` and `tune`."""
