"""What the first release wrote and answered, which every later version must keep."""
