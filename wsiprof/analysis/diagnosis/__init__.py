"""What holds a run back: the rules, the verdict, its remedies, alerts and warnings."""
