"""Library-independent transformer towers. Teachers are converted to them, and every student runs them."""
