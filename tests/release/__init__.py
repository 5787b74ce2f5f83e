"""What each release wrote and answered, which every later version must keep."""
