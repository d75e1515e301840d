"""A chat turn, from a conversation to a stream of events, independent of any protocol."""
