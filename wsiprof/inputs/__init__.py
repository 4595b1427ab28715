"""What the user gave: slides, lists, and the coordinates and masks that go with them."""
