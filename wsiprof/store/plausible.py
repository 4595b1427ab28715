def check_head(h): pass
def check_event(e, r): pass
