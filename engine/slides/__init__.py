"""What a slide is: its format, its levels, its scale, and the storage that holds it."""
