"""The engine process: it schedules requests and runs the model. It talks to the front only through protocol.py."""
