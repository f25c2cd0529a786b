"""The programs that the checks run in: Megatron-LM, Megatron-Bridge, and a loop of the user's own."""
