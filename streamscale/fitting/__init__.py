"""From steps and a source to a fitted state.

`plan` decides which steps each column goes through. `column` fits one such chain, asking for
summaries as it goes; `gather` answers all the columns' requests in one pass; `run` joins the two.
"""
