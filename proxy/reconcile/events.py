from proxy.reconcile.ledger import detail_of as detail_of
