"""A chat turn, from a conversation to a stream of events, in no protocol's terms."""
