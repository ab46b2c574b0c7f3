"""The settings that transformers keeps beside a model.

They are written into the model's own file when a tokenizer is found, and never when it is loaded. So a dataset stores
the tokenizer as it was understood then, and a later release that understands more does not change its ids.
"""
