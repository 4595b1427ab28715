"""Bars, panels and charts, drawn cell by cell: stock widgets would cost half a core."""
