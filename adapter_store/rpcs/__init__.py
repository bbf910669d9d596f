"""The handlers of AdapterStoreService, by subject. `service.py` puts them together. Protobuf types end here."""
