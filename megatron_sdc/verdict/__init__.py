"""The rules that turn the checks' measurements into attributions, and attributions into an action.

An attribution (types.py) is one conclusion: a verdict, the ranks that it names and a proposed action.
The code here is pure Python with no torch and no communication. Every rank runs it on the same gathered
input, so all ranks reach the same decision.
"""
