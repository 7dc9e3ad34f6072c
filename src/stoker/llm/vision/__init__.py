"""Images and video, from the start's plan to a step's rows. A text model imports none of this."""
