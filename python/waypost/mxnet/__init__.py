"""Gluon's objects are entries of a state as they are, so there is nothing to import here."""
