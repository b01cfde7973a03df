"""Loading a teacher with its library, and converting it to loopclip's towers."""
