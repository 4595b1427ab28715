"""CSV files, however a spreadsheet or a person saved them."""
