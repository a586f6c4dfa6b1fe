"""Give each module a result, by running the reference on the inputs that the module had."""
