"""`polymoe chat`: a conversation with a model, a run or an export."""
