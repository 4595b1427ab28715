"""A run's events, sorted into series and facts."""
