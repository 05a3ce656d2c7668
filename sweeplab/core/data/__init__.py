"""Text and images: prepared into flat files once, then mapped into memory and cut into batches."""
