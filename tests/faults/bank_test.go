package faults

// Transfers between accounts in interactive transactions, each of which also writes values that no two
// nodes would make alike.

import (
	"context"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
)

const (
	accounts = 8
	allMoney = 100 * accounts
)

// Each transfer also writes `bulk` random bytes.
func bankSchema(bulk int) string {
	return fmt.Sprintf(`
		CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance INTEGER NOT NULL CHECK (balance >= 0));
		INSERT INTO accounts VALUES (0, 100), (1, 100), (2, 100), (3, 100), (4, 100), (5, 100), (6, 100), (7, 100);
		CREATE TABLE transfers (
			number INTEGER NOT NULL, payer INTEGER, payee INTEGER, amount INTEGER,
			at TEXT DEFAULT CURRENT_TIMESTAMP, luck INTEGER DEFAULT (random()), bulk BLOB DEFAULT (randomblob(%d)))`, bulk)
}

type bank struct {
	t *testing.T
	ledger
}

func (b *bank) step(c *client) {
	if c.random.IntN(3) == 0 {
		_ = c.attempt(b.audit)
		return
	}
	number := b.next()
	_ = c.attempt(func(ctx context.Context, conn *pgx.Conn) error {
		if err := transfer(ctx, conn, c, number); err != nil {
			return err
		}
		_, err := conn.Exec(ctx, "COMMIT")
		b.settle(number, fateOf(err), c.node)
		return err
	})
}

// transfer writes balances that it has worked out itself, so a lost update would change the total.
func transfer(ctx context.Context, conn *pgx.Conn, c *client, number int) error {
	if _, err := conn.Exec(ctx, []string{"BEGIN", "BEGIN IMMEDIATE", "BEGIN CONCURRENT"}[c.random.IntN(3)]); err != nil {
		return err
	}
	pair, balances := c.random.Perm(accounts)[:2], [2]int{}
	for side, id := range pair {
		if err := conn.QueryRow(ctx, "SELECT balance FROM accounts WHERE id = $1", id).Scan(&balances[side]); err != nil {
			return err
		}
	}
	amount := c.random.IntN(balances[0] + 1)
	for side, balance := range []int{balances[0] - amount, balances[1] + amount} {
		if _, err := conn.Exec(ctx, "UPDATE accounts SET balance = $1 WHERE id = $2", balance, pair[side]); err != nil {
			return err
		}
	}
	_, err := conn.Exec(ctx, "INSERT INTO transfers (number, payer, payee, amount) VALUES ($1, $2, $3, $4)",
		number, pair[0], pair[1], amount)
	return err
}

func (b *bank) audit(ctx context.Context, conn *pgx.Conn) error {
	var total int
	err := conn.QueryRow(ctx, "SELECT sum(balance) FROM accounts").Scan(&total)
	if err == nil && total != allMoney {
		b.t.Errorf("the accounts hold %d, not %d", total, allMoney)
	}
	return err
}

// reconcile holds the books of one node to what every client was told.
func (b *bank) reconcile(ctx context.Context, conn *pgx.Conn) error {
	balances, times := [accounts]int{}, map[int]int{}
	var number, payer, payee, amount int
	rows, _ := conn.Query(ctx, "SELECT number, payer, payee, amount FROM transfers")
	_, err := pgx.ForEachRow(rows, []any{&number, &payer, &payee, &amount}, func() error {
		times[number]++
		balances[payer] -= amount
		balances[payee] += amount
		return nil
	})
	if err != nil {
		return err
	}
	if err := b.compare(times); err != nil {
		return err
	}
	var id, balance int
	rows, _ = conn.Query(ctx, "SELECT id, balance FROM accounts")
	_, err = pgx.ForEachRow(rows, []any{&id, &balance}, func() error {
		if balance != 100+balances[id] {
			return fmt.Errorf("account %d holds %d, but its transfers make %d", id, balance, 100+balances[id])
		}
		return nil
	})
	return err
}
