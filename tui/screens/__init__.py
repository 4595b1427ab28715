"""Dialogs that open over the views."""
