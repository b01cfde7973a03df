"""Stage one: image sources, transforms, teachers, and the bank that stores the teacher's inputs and features."""
