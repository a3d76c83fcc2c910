"""Results as JSON and CSV. The keys and columns are public: add to them, never change them."""
