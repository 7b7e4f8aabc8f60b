"""Deployment files, and the check of the image. Not part of the installed package."""
