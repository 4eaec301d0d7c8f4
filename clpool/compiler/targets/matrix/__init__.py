"""Any vendor's matrix instructions, behind one small interface."""
