"""A run or a model shown to people: as text, as a picture and as a page."""
