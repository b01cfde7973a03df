"""Stage two: recursive students, trained from a bank."""
