"""`kiln serve`: modules over HTTP, by OpenAI's protocol and the Open Inference Protocol."""
