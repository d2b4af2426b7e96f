"""What each server does to a request before the model sees it. `table.py` lists them."""
