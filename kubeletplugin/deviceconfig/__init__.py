"""Changes a GPU to suit a claim, and changes it back."""
