"""`Report`, and the forms in which it is shown. Only TensorBoard's imports torch."""
