"""One loader for each file format. `table.py` lists them."""
