"""What all algorithms share: settings, minibatches, the update and compiling."""
