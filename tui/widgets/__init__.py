"""The parts that views are built from. Only the lines on screen are ever drawn."""
