"""Pictures and video: from a URL, a file or an array to the tiles that a vision tower reads."""
