"""One module for each subject. Every module here is imported, so that its `@page` views get routes."""
