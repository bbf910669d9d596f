"""Handles the RPCs of AdapterStoreService, in groups that each hold only the parts that they use.

`service.py` has checked the caller's role by the time that a handler runs. Handlers run on the event loop, so they give
whatever blocks to a lane. Protobuf types end here.
"""
