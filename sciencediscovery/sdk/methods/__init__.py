"""The methods of `Project`, one module for each subject."""
