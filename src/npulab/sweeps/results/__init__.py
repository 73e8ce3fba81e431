"""The results of a sweep: their table, ranking, picture and folder."""
