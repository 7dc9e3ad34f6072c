"""Each family's way of cutting a picture into tiles, as its Hugging Face processor does."""
