"""The protocol of a memory, the open one, the policy, and changes that wait."""
