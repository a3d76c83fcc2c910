"""What all of `processing` uses: errors, module paths, NumPy tables, storage, text and units."""
