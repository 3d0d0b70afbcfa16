"""Every private name of torch that the compiler uses, so that an upgrade has one place to check."""
