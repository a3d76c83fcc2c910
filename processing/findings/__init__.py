"""Problems that a profile shows. Each has one file, with its detection, its stake and its words."""
