"""Tests of the mirror, against a real S3 server on loopback."""
