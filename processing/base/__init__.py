"""What every other room uses: errors, module paths, NumPy tables, storage, text and units."""
