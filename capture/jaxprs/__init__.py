"""Reading a jaxpr into the program model, which gives the program as the user wrote it."""
