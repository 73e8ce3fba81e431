"""How npulab writes files: whole or not at all, and never over one of the user's."""
