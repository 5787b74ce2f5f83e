"""Episodes that other processes play over HTTP, for training and for serving."""
